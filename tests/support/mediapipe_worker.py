"""Runs in MediaPipe's own environment.

pack BUNDLE          makes a hand landmarker of the models in the wheel, with MediaPipe's own writers
run BUNDLE PHOTO...  prints the landmarks of a hand in each photo, as JSON
"""

import json
import sys
from pathlib import Path

import flatbuffers
import mediapipe
from mediapipe.tasks.metadata import metadata_schema_py_generated as schema
from mediapipe.tasks.python import BaseOptions, vision
from mediapipe.tasks.python.metadata.metadata import MetadataPopulator
from mediapipe.tasks.python.metadata.metadata_writers import metadata_info, model_asset_bundle_utils

MODULES = Path(mediapipe.__file__).parent / "modules"


def with_metadata(path, outputs):
    image = metadata_info.InputImageTensorMd(norm_mean=[0.0], norm_std=[255.0], color_space_type=1)
    graph, model = schema.SubGraphMetadataT(), schema.ModelMetadataT()
    graph.inputTensorMetadata = [image.create_metadata()]
    graph.outputTensorMetadata = [schema.TensorMetadataT() for _ in range(outputs)]
    model.subgraphMetadata = [graph]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), MetadataPopulator.METADATA_FILE_IDENTIFIER)
    populator = MetadataPopulator.with_model_buffer((MODULES / path).read_bytes())
    populator.load_metadata_buffer(builder.Output())
    populator.populate()
    return populator.get_model_buffer()


def pack(bundle):
    models = {
        "hand_detector.tflite": with_metadata("palm_detection/palm_detection_full.tflite", 2),
        "hand_landmarks_detector.tflite": with_metadata("hand_landmark/hand_landmark_full.tflite", 4),
    }
    model_asset_bundle_utils.create_model_asset_bundle(models, bundle)


def run(bundle, *photos):
    with vision.HandLandmarker.create_from_options(vision.HandLandmarkerOptions(BaseOptions(bundle))) as landmarker:
        results = [landmarker.detect(mediapipe.Image.create_from_file(photo)) for photo in photos]
    print(json.dumps([[[mark.x, mark.y] for hand in each.hand_landmarks for mark in hand] for each in results]))


if __name__ == "__main__":
    {"pack": pack, "run": run}[sys.argv[1]](*sys.argv[2:])
