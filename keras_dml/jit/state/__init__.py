"""How the guards read Python's state.

`structure` takes any object apart, `arrays` reads data on the host, and `bookkeeping` says which attributes are a
library's own records. `kinds` gathers that for each class. `walk` describes the objects, and `baseline`
compares them.
"""
