# A task for lm-evaluation-harness that needs no download. Run it from the folder above this one.
task: capitals
dataset_path: json
dataset_kwargs: { data_files: examples/capitals.jsonl }
test_split: train
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: right
metric_list: [{ metric: acc }]
