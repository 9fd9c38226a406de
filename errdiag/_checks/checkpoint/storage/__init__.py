"""Files as bytes, on a disk or in an object store."""
