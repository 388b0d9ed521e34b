# shellcheck shell=bash
# A real model on loopback: SmolLM2-135M-Instruct under llama.cpp. Source it after lib.sh.
#
# "Run the shell command: echo hello" makes it call a tool named `shell`. Assert on structure, never on wording.

SMALL_MODEL_REPO=HuggingFaceTB/SmolLM2-135M-Instruct

small_model_python() {
  python_env small-model-python 'gguf==0.19.*' 'huggingface_hub==2.*' 'numpy==2.*'
}

install_llama() {
  need micromamba
  micromamba create --quiet --yes --prefix "$CACHE/llama" --channel conda-forge "$1"
}

convert_small_model() {
  local bin=$CACHE/small-model-python/bin
  small_model_python
  "$bin/hf" download "$SMALL_MODEL_REPO" config.json model.safetensors tokenizer.json tokenizer_config.json \
    --local-dir "$SCRATCH/weights" --quiet >/dev/null
  mkdir "$CACHE/small-model"
  "$bin/python" "$INTEROP/small-model/to_gguf.py" "$SCRATCH/weights" "$CACHE/small-model/model.gguf"
}

# Serves chat completions, Messages and Responses on a free port, and sets MODEL_URL to their base.
start_small_model() {
  local llama='llama.cpp>=9222=cpu*'
  cached llama "$llama" install_llama "$llama"
  cached small-model "$SMALL_MODEL_REPO $(cksum <"$INTEROP/small-model/to_gguf.py")" convert_small_model
  # One thread: the model's threads spin while they wait for each other, which crawls when the cores are shared.
  start_server "$CACHE/llama/bin/llama-server" --model "$CACHE/small-model/model.gguf" --host 127.0.0.1 --port 0 \
    --ctx-size 4096 --parallel 1 --threads "${SMALL_MODEL_THREADS:-1}" --no-webui --offline \
    --jinja --chat-template-file "$INTEROP/small-model/tools.jinja"
  # shellcheck disable=SC2034
  MODEL_URL=$SERVER_URL/v1
}

# start_small_agent TOML: starts the model, and a node on $SCRATCH/data whose agent `small` uses it. TOML goes on from
# the agent's table [engine.body].
start_small_agent() {
  start_small_model
  mkdir "$SCRATCH/agent"
  cat >"$SCRATCH/agent/agent.toml" <<TOML
name = "small"
[engine]
provider = "openai"
model = "smollm2"
base_url = "$MODEL_URL"
max_tokens = 100
[engine.body]
temperature = 0
$1
TOML
  "$TARGET/debug/fascicle" serve --data "$SCRATCH/data" --listen 127.0.0.1:0 --agent "$SCRATCH/agent" >"$SCRATCH/node.log" 2>&1 &
  SERVER_PIDS+=($!)
  until [[ -e $SCRATCH/data/client.json ]]; do
    kill -0 $! 2>/dev/null || fail "the node did not start: $(cat "$SCRATCH/node.log")"
    sleep 0.1
  done
}
