"""Prints the contracts as JSON Schema."""

import json

from .schema import export_json_schema

print(json.dumps(export_json_schema(), indent=2))
