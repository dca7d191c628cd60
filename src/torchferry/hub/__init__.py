"""Models from transformers, timm and torchvision. Those libraries are optional, and only this package knows them."""
