"""Run one trial, and print its figures as JSON: python -m trials LIBRARY SYSTEM TRIAL [NUMBERS]."""

import json
import pkgutil
import sys

library, _, trial, *numbers = sys.argv[1:]
figures = pkgutil.resolve_name(f"trials.{trial}")(*map(int, numbers))
print(json.dumps(figures if library == "both" else [figures]))
