#!/usr/bin/env bash
# Builds every recipe in engines/ and checks it, and then checks a checkpoint in Apple's format.
source "$(dirname "$0")/setup.sh"
install -e .

for recipe in engines/*.toml; do
    trt-graphs build "$recipe" -o "${recipe%.toml}"
done
echo
trt-graphs check engines/*.toml

echo
drafter=engines/random-drafter
python scripts/random_checkpoint.py $drafter
trt-graphs check beam_search --set checkpoint=$drafter --set embedding=$drafter/embedding.safetensors
