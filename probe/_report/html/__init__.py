"""The page to explore. Its markup, style and scripts are in assets/."""
