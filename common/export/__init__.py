"""A model for llama.cpp and Ollama: its GGUF file, its Modelfile, and a check of both against the source."""
