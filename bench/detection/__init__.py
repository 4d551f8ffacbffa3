"""How often probe's first finding is the planted cause, and how often it cries wolf."""
