# Large batches. Give compose a torch.optim.SGD with momentum and a high learning rate.
version: 1
lars: true
