"""A lab's own recordings and configuration: checked, sized up, and opened read-only."""
