"""Sending the stats of worker processes to their parent, over a local socket."""
