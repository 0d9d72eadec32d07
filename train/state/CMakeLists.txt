add_library(shardkeep_train_state
  conversion_advice.cc
  fresh_weights.cc
  precision.cc
  stored_adam.cc
  stored_weights.cc
  training_state.cc
  untrained_tensors.cc
)
target_link_libraries(shardkeep_train_state PUBLIC shardkeep::convert PRIVATE fmt::fmt)
