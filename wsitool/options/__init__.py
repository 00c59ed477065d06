"""Every command option, declared once, and its parsing from flags, keywords and files."""
