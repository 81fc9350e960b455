# serve --config configs/presets/qwen3-0.6b.yaml
model: Qwen/Qwen3-0.6B
enforce-eager: true
max-model-len: 32768
