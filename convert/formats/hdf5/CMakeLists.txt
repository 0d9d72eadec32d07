target_link_libraries(shardkeep_convert PRIVATE HDF5::HDF5)
