include: _sentences.yaml
task: sentences_perplexity
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{prefix}} {{endings[label]}}"
metric_list:
  - metric: bits_per_byte
