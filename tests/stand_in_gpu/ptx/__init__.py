"""Translates one kernel from PTX to C++, for the stand-in driver to run."""
