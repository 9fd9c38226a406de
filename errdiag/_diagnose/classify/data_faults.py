"""Damaged input, known by the messages of the libraries that decode it."""

from errdiag._diagnose.classify.signature import Signature

SIGNATURES = (
    Signature(
        "image-truncated",
        "data",
        ("image file is truncated", "truncated file read"),
        "The image file is cut short.",
        "Download it again or remove it.",
        aside="LOAD_TRUNCATED_IMAGES would only train on the missing part as padding.",
        refers_back=True,
    ),
    Signature(
        "not-an-image",
        "data",
        ("cannot identify image file",),
        "The file is no image: often it is empty, or an error page saved under an image's name.",
        "Download it again or remove it.",
        refers_back=True,
    ),
    Signature(
        "image-damaged",
        "data",
        ("broken data stream", "broken png file", "unrecognized data stream contents"),
        "The image data is damaged.",
        "Download the file again or remove it.",
    ),
    Signature(
        "not-audio",
        "data",
        ("does not start with riff id", "format not recognised"),
        "The file is no audio: often it is empty, or an error page saved under a clip's name.",
        "Download it again or remove it.",
        refers_back=True,
    ),
    Signature(
        "uneven-batch",
        "data",
        (
            "stack expects each tensor to be equal size",
            "each element in list of batch should be of equal size",
            "trying to resize storage that is not resizable",
        ),
        "The samples of a batch differ in size.",
        "Scan the dataset itself with --batch-size to see which are the odd ones, then resize or "
        "pad them.",
    ),
)
