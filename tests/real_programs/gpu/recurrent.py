"""cuDNN's LSTM and GRU with dropout on packed sequences, and the fused cells."""

import torch
from recipes import DEVICE, show_weights, train
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

stacks = [kind(32, 32, num_layers=2, dropout=0.2) for kind in (nn.LSTM, nn.GRU)]
model = nn.ModuleList([*stacks, nn.LSTMCell(32, 32), nn.GRUCell(32, 32)]).to(DEVICE)


def loss():
    lstm, gru, lstm_cell, gru_cell = model
    packed = pack_padded_sequence(torch.randn(9, 3, 32, device=DEVICE), [9, 6, 4])
    hidden, _ = pad_packed_sequence(gru(lstm(packed)[0])[0])
    return gru_cell(lstm_cell(hidden.mean(0))[0]).square().mean()


train(model, loss)
show_weights(model)
