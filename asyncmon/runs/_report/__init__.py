"""From what is known of a run to what a report says of it.

`document` makes the JSON data that `Run.to_dict` returns, which is called a report here. `sections`
makes tables and sentences of that, and `views` chooses among them.
"""
