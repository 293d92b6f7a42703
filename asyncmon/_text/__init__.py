"""How a value and a table look, wherever they are shown.

`values` spells numbers and names. A report is a list of `sections`, which are plain data. `plain`
draws them as text and `html` as HTML. The third drawer needs rich: `cli/_render/terminal.py`.
"""
