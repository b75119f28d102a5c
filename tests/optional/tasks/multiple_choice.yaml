include: _sentences.yaml
task: sentences_multiple_choice
output_type: multiple_choice
doc_to_text: prefix
doc_to_choice: endings
doc_to_target: label
metric_list:
  - metric: acc
  - metric: acc_norm
