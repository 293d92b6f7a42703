"""Merging the windows of all ranks on rank 0, through the job's store."""
