# Settings shared by the three tasks. The sentences are model-written and model-labelled.
tag: sentences
dataset_path: json
dataset_kwargs:
  data_files:
    test: sentences.jsonl
test_split: test
