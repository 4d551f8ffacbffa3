"""What `probe demo` shows."""
