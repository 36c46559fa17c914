"""Flags, messages and exit statuses.

errors     How a command ends when it cannot go on: a message and a status, never a traceback
flags      Settings as frozen dataclasses, filled from flags and YAML
log        Lines for people: on the console, and in a run's log file
options    The flags that every trainer has
report_to  The --report_to flag: which experiment trackers a run logs to, and under which names
typos      Which known name a mistyped one stands for
yaml_file  A safe YAML reader
"""
