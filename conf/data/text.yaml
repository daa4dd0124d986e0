_target_: expmgr.examples.text.TextData
path: null  # a UTF-8 text file; by default, the prose of Python's own help
context: 64
batch_size: 12
num_workers: 0
