"""What formats keep their tensors in: pickles, zips, zarr and OCDBT."""
