HOSTILE = [
    "grad/</script><img src=x onerror=window.hacked=1>/kernel",
    "grad/注意層/重み",
    "grad/$\\notatexcommand{x}$ $data/kernel",
    "grad/<!--<script> **bold** `tick` &amp;/kernel",
    "grad/\x1b[31mслой\n\u202e\ud800\U000f0000/kernel",  # noqa: RUF001
    "grad/" + "very_long_name_" * 12 + "/kernel",
]
