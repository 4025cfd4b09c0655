# For slow links between nodes. Each node is a replica, and they meet after every 50 updates, with
# a block momentum of 1 - 1/nodes and its look-ahead. After Chen and Huo, "Scalable Training of Deep
# Learning Machines by Incremental Block Training". It needs two nodes or more.
version: 1
optimizer:
  type: sgd
  lr: 0.1
  momentum: 0.9
strategy:
  bmuf: true
  bmuf_configs:
    replica_size: node
    global_sync_iter: 50
    use_nbm: true
