"""The driving side: it has asv and git do the work, and never imports torch."""
