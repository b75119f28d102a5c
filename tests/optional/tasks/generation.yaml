include: _sentences.yaml
task: sentences_generation
output_type: generate_until
doc_to_text: prefix
doc_to_target: " {{endings[label]}}"
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 8
  do_sample: false
metric_list:
  - metric: exact_match
