"""Reading a profile."""

import json
import tempfile


def read(profile):
    """Its events by category, in order. A profile can be read only once."""
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        with open(path) as trace:
            events = [event for event in json.load(trace)["traceEvents"] if "cat" in event]
    by_category = {}
    for event in sorted(events, key=lambda event: event["ts"]):
        by_category.setdefault(event["cat"], []).append(event)
    return by_category
