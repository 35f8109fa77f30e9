"""The routes for RL trainers, which exist only with VLLM_SERVER_DEV_MODE=1."""
