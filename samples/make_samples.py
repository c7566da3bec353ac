"""Trains the sample classifier and writes every file of this folder. Needs tensorflow, scikit-learn and qtool."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
TEST_SAMPLES, CALIBRATION_SAMPLES = 500, 200


def build_model():
    image = keras.Input((8, 8, 1), name="image")
    x = keras.layers.Conv2D(16, 3, padding="same", activation="relu", name="conv1")(image)
    x = keras.layers.Conv2D(32, 3, padding="same", activation="relu", name="conv2")(x)
    x = keras.layers.MaxPooling2D(name="pool")(x)
    x = keras.layers.Flatten(name="flatten")(x)
    x = keras.layers.Dropout(0.3, name="dropout")(x)
    x = keras.layers.Dense(48, name="hidden")(x)
    x = keras.layers.LayerNormalization(name="norm")(x)  # converts to MEAN, RSQRT and elementwise operators
    x = keras.layers.ReLU(name="relu")(x)
    scores = keras.layers.Dense(10, activation="softmax", name="scores")(x)
    return keras.Model(image, scores, name="digits")


def convert(model):
    """With a batch of one, so that every shape is fixed, as microcontrollers need."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    image = tf.TensorSpec((1, 8, 8, 1), name="image")
    archive.add_endpoint("serving_default", lambda image: {"scores": model(image, training=False)}, [image])
    with TemporaryDirectory() as folder:
        archive.write_out(folder, verbose=False)
        return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def main():
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, ..., None] / 16).astype(np.float32), digits.target[order]
    test, train = slice(TEST_SAMPLES), slice(TEST_SAMPLES, None)

    model = build_model()
    model.compile("adam", keras.losses.CategoricalCrossentropy(label_smoothing=0.05), metrics=["accuracy"])
    targets = keras.utils.to_categorical(labels)
    model.fit(images[train], targets[train], epochs=25, verbose=0)
    print(f"Test accuracy: {model.evaluate(images[test], targets[test], verbose=0)[1]:.1%}")

    (HERE / "digits.tflite").write_bytes(convert(model))
    np.save(HERE / "digits_calibration.npy", images[train][:CALIBRATION_SAMPLES])
    np.save(HERE / "digits_test.npy", images[test])
    np.save(HERE / "digits_labels.npy", labels[test].astype(np.int64))
    subprocess.run(["qtool", "convert", HERE / "digits.tflite", "-o", HERE / "digits.circle"], check=True)


if __name__ == "__main__":
    main()
