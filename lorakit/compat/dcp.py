"""The classes in a Distributed Checkpoint's `.metadata`. Nothing is replaced.

That file is a pickle, and torch loads it with no limit on what it may run. lorakit allows only these names,
some of them private. The list stays until the format is no pickle, and old checkpoints need it after that.
"""

# A Distributed Checkpoint's `.metadata` is a pickle, which torch loads without restrictions. lorakit allows
# only these names in it, apart from dtypes and paths.
DCP_METADATA_CLASSES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
}
