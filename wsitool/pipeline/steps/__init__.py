"""The steps that need no trained model: mask, tile and embed."""
