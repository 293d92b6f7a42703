"""A plain torch loop under `asyncmon run`.

`hooks` sees the script's calls. `loop` cuts the time into `laps` at each of them, and sorts those
into training, evaluation and checkpoints. `turns` makes steps of the training, and logs them.
"""
