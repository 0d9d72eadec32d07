add_executable(make_small_gpt2 make_small_gpt2.cc)
target_link_libraries(make_small_gpt2 PRIVATE shardkeep::convert)

add_executable(resumable_loop resumable_loop.cc)
target_link_libraries(resumable_loop PRIVATE shardkeep::ckpt)

add_executable(save_and_load save_and_load.cc)
target_link_libraries(save_and_load PRIVATE shardkeep::ckpt)
