# Pretrains a tiny ViT on drawn shapes without their labels, then fine-tunes it with them.
cd "$OUT"
"$PYTHON" -m scripts.demos.data2vec_data --out shapes
"$PYTHON" -m data2vec.train --config-name tiny task.data=shapes checkpoint.save_dir=pretrained \
    optimization.max_update=400 checkpoint.save_interval_updates=200 common.log_interval=100
"$PYTHON" -m data2vec.train --config-name tiny_finetune task.data=shapes checkpoint.save_dir=finetuned \
    optimization.max_update=200 model.model_path=pretrained/checkpoint_last.pt common.log_interval=100
"$PYTHON" -m data2vec.masks --image shapes/val/ring/00002.png --count 5 --out "$OUT/masks.png"
echo "Accuracy in percent on shapes that it has not seen; guessing gives 20:"
"$PYTHON" -m data2vec.evaluate --checkpoint finetuned --data shapes
