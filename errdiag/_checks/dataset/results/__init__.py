"""What a scan concludes from its tally, and the files that it keeps."""
