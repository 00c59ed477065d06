"""The baseline architectures that MEGT is compared with."""
