"""Running a step with any set of its ops in a wider format."""
