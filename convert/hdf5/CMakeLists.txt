target_sources(shardkeep_convert PRIVATE
  bookkeeping.cc
  chunk_cache.cc
  chunk_reader.cc
  confinement.cc
  elements.cc
  filters.cc
  hdf5_export.cc
  hdf5_source.cc
  listing.cc
  storage.cc
  survey.cc
  walk.cc
)
target_link_libraries(shardkeep_convert PRIVATE $<BUILD_INTERFACE:cereal::cereal> HDF5::HDF5 ZLIB::ZLIB)
