"""Proves a GPU: `bash scripts/prove_gpu.sh OUT`.

__main__  the order of the parts, the time limit, the report and the archive
parts     what each part runs, and what it finds
workshop  runs commands against a deadline, with one log
"""
