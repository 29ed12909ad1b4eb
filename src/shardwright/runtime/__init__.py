"""What ranks execute: redistribution, parameter buckets, and the distributed forms of a few ops."""
