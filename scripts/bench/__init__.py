"""`make bench`: expmgr's real path beside its peers and the raw limit. docs/performance.md explains the rows."""
