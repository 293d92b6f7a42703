"""CPU, memory and GPU use, as gauges. psutil is imported when watching begins."""
