"""A script that parses and sorts."""

import json

body = json.dumps([{"id": number * 7919 % 1000} for number in range(5000)])
for _ in range(1500):
    sorted(json.loads(body), key=lambda row: row["id"])
