"""wsitool is imported before torch, as in its commands, so that its allocator setting applies."""

import wsitool  # noqa: F401
