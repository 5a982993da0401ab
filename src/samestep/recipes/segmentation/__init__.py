"""Semantic segmentation: Auto-DeepLab, trained from a searched architecture."""
